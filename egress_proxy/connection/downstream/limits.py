"""The limits on open connections: the ramp's, and each namespace's."""

from typing import Any

from egress_proxy.model.facts import Facts, Kind

MAX_REFUSING = 32  # clients over a limit that are being told so; any more are just reset
COLUMNS = 16384  # on the board: the ramp's total, and then each namespace that has a limit
ROW_BYTES = 4 * COLUMNS


class Columns(dict[str, int]):
    """Each limited namespace's column. None moves, so workers agree while a policy is on its way."""

    def admit(self, facts: Facts, kind: Kind, key: Any) -> list[str]:
        """After that change to `facts`. Returns those that are new."""
        policy = facts.policy
        if kind is Kind.POLICY:  # `namespaces."*"` can limit any that has a caller
            names = {*policy.namespaces, *policy.callers.values(), *(pod[0] for pod in facts.pods)}
        else:
            names = {key[0]} if kind is Kind.POD else set()
        limited = sorted(name for name in names if policy.of(name).max_connections is not None)
        for name in (new := [name for name in limited if name not in self]):
            self[name] = 1 + len(self) % (COLUMNS - 1)
        return new


class ConnectionLimits:
    """Counts on a board that workers share. Each writes only its own row, so there is no lock."""

    def __init__(self, limit: int, own_limit: int, board: memoryview, row: int, columns: Columns) -> None:
        """`limit` is the ramp's, and `own_limit` this process's."""
        self._limit, self._own_limit = limit, own_limit
        self.refusing = 0
        self._board = board.cast("i")
        self._row = self._board[row * COLUMNS : (row + 1) * COLUMNS]
        self._columns = columns
        self._by_namespace: dict[str, int] = {}
        self._totals = self._board[::COLUMNS]

    @property
    def taken(self) -> int:
        return self._row[0]

    def lay_out(self, facts: Facts, kind: Kind, key: Any) -> None:
        for name in self._columns.admit(facts, kind, key):
            self._row[self._columns[name]] += self._by_namespace.get(name, 0)

    def acquire(self) -> bool:
        """It counts itself in before it looks, so of two that race for the last place neither is unseen."""
        self._row[0] = own = self._row[0] + 1
        if own <= self._own_limit and sum(self._totals) <= self._limit:
            return True
        self._row[0] = own - 1
        return False

    def take_over(self) -> None:
        """The place that was just released. Another worker that saw it free puts the ramp over by one."""
        self._row[0] += 1

    def has_room_for(self, namespace: str, limit: int) -> bool:
        column = self._columns.get(namespace)
        return not column or sum(self._board[column::COLUMNS]) < limit

    def acquire_for(self, namespace: str, limit: int | None) -> bool:
        if column := self._columns.get(namespace):
            self._row[column] += 1
            if limit is not None and sum(self._board[column::COLUMNS]) > limit:
                self._row[column] -= 1
                return False
        self._by_namespace[namespace] = self._by_namespace.get(namespace, 0) + 1
        return True

    def release(self, namespace: str | None) -> None:
        self._row[0] -= 1
        if namespace:
            if column := self._columns.get(namespace):
                self._row[column] -= 1
            if left := self._by_namespace.pop(namespace) - 1:
                self._by_namespace[namespace] = left


class Permit:
    """One connection's hold on those limits. A client that is over one gives up its place at once."""

    __slots__ = ("_limits", "_namespace", "over_limit")

    def __init__(self, limits: ConnectionLimits, over_limit: str | None) -> None:
        """`over_limit`: the limit that it is over. If None, its place in the ramp has been acquired."""
        self._limits, self.over_limit = limits, over_limit
        self._namespace: str | None = None
        if over_limit:
            limits.refusing += 1

    def count_for(self, namespace: str, limit: int | None) -> None:
        if self.over_limit:
            return
        if self._limits.acquire_for(namespace, limit):
            self._namespace = namespace
        else:
            self.revoke(f"{namespace} is at the policy's maxConnections, {limit}")

    def revoke(self, why: str) -> None:
        self.release()
        self.over_limit = why
        self._limits.refusing += 1

    @property
    def worth_telling(self) -> bool:
        return self._limits.refusing <= MAX_REFUSING

    def release(self) -> None:
        if self.over_limit:
            self._limits.refusing -= 1
        else:
            self._limits.release(self._namespace)
