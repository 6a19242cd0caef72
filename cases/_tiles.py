"""Takes a case of tiles to TileLang's C backend too, which has one thread and no memory scopes."""

import inspect

from _elementwise import on_c


def allocator(scope, backend):
    """C fills, reduces and multiplies only local tiles."""
    import tilelang.language as T

    return getattr(T, "alloc_local" if backend == "tilelang-c" else f"alloc_{scope}")


def also_on_c(when=lambda: True, **only):
    """Arguments for `case`. An axis whose other values C refuses, or does not tell apart, keeps `only` one there."""

    def applies(backend, **grid):
        dtypes = [grid[key] for key in grid.keys() & {"dtype", "source"} - only.keys()]
        fits_c = on_c(*dtypes, *grid.get("types", ())) and all(grid[key] == value for key, value in only.items())
        return (backend != "tilelang-c" or fits_c) and when(*map(grid.get, inspect.signature(when).parameters))

    return {"when": applies, "pass_configs": {"tilelang-c": {"tirx.disable_vectorize": True}}}
