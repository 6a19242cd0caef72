"""From programs to results, with no compiler: guarded memory, the launchers and bundles."""
