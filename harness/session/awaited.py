"""Lets each cell go on to its next stage as soon as what it waits for has come."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator


class Awaited[K, V]:
    """Values that come one by one. It is for one thread."""

    def __init__(self) -> None:
        self.values: dict[K, V] = {}
        self._waiting: dict[K, list[tuple[Iterator[K], Callable[[], None]]]] = defaultdict(list)

    def put(self, key: K, value: V) -> None:
        self.values[key] = value
        for rest, then in self._waiting.pop(key, ()):
            self.when(rest, then)

    def when(self, keys: Iterable[K], then: Callable[[], None]) -> None:
        """Calls `then` once all of these have their values, which may be at once."""
        for key in (rest := iter(keys)):
            if key not in self.values:
                self._waiting[key].append((rest, then))
                return
        then()
