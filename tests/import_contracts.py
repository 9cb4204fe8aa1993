"""A contract for import-linter, whose wildcards cannot match a leading underscore."""

from importlinter import Contract, ContractCheck, output


class PrivateModulesContract(Contract):
    """A module or package with a leading underscore is imported only from within its parent."""

    def check(self, graph, verbose):
        violations = []
        for module in graph.modules:
            parent, is_private, _ = module.rpartition("._")
            violations += [
                f"{importer} -> {module}"
                for importer in graph.find_modules_that_directly_import(module)
                if is_private and not f"{importer}.".startswith(f"{parent}.")
            ]
        return ContractCheck(kept=not violations, metadata={"violations": sorted(violations)})

    def render_broken_contract(self, check):
        for violation in check.metadata["violations"]:
            output.print_error(violation)
