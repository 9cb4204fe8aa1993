from importlib.util import find_spec

import pytest

# A GPU host without a network may have only the core's dependencies.
REQUIREMENTS = {
    "check_language.py": ["pydantic", "transformers", "accelerate"],
    "check_models.py": ["pydantic", "loky", "mlxtend", "pooch"],
}


class RequiringModule(pytest.Module):
    def collect(self):
        if missing := [name for name in REQUIREMENTS[self.path.name] if not find_spec(name)]:
            pytest.skip(f"needs {', '.join(missing)}", allow_module_level=True)
        return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    if module_path.name in REQUIREMENTS:
        return RequiringModule.from_parent(parent, path=module_path)
    return None
