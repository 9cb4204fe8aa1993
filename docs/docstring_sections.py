"""A Griffe extension for the API reference."""

import griffe


class ExampleSections(griffe.Extension):
    """Render `Example:` sections as code. Griffe recognises only the plural heading."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")
