"""From rows to a ``FitResult``: one module for each kind of classifier, over shared subpackages."""
