"""Integer members in integer groups, with constant-time moves. Used for clusters, inverted lists and tree nodes."""

from typing import NamedTuple, Self

import numpy as np

from sidstream.core.arrays import Ints, ensure_capacity
from sidstream.core.kernels.jit import njit

NONE = -1
_INTERLEAVED_LISTS = 32


class Groups(NamedTuple):
    """One doubly linked list per group, in int32 arrays that compiled code accepts. A missing entry is NONE."""

    # By member.
    group: Ints
    next_member: Ints
    previous_member: Ints
    # By group. The head is the newest member.
    head: Ints
    size: Ints

    @classmethod
    def create_empty(cls) -> Self:
        return cls(*(np.zeros(0, np.int32) for _ in cls._fields))

    def with_capacity(self, member_count: int, group_count: int) -> Groups:
        """Return `self` if it is large enough, and otherwise a larger copy."""
        if member_count <= len(self.group) and group_count <= len(self.head):
            return self
        group, next_member, previous_member = (ensure_capacity(array, member_count, NONE) for array in self[:3])
        head = ensure_capacity(self.head, group_count, NONE)
        return Groups(group, next_member, previous_member, head, ensure_capacity(self.size, group_count))

    def move_members(self, members: Ints, group_ids: Ints | int) -> None:
        """Remove each member from its group, if any, and insert it into its group of `group_ids`, unless NONE."""
        targets = np.empty(len(members), np.int32)
        targets[:] = group_ids
        _move_members(self, np.array(members, np.int32), targets)

    def get_members(self, group_ids: Ints | int) -> Ints:
        """Return the concatenated members of `group_ids`, each group in order of insertion."""
        return gather_members(self, np.array(group_ids, np.int64, ndmin=1), 0)


@njit(cache=True, nogil=True, inline="always")
def insert_member(groups: Groups, member: int, group: int) -> None:
    """Insert `member`, which must not be in any group."""
    head = groups.head[group]
    groups.group[member] = group
    groups.next_member[member] = head
    groups.previous_member[member] = NONE
    if head != NONE:
        groups.previous_member[head] = member
    groups.head[group] = member
    groups.size[group] += 1


@njit(cache=True, nogil=True)
def gather_members(groups: Groups, group_ids: Ints, padding: int) -> Ints:
    """Return the members of `group_ids`, then `padding` zeros. Traversals interleave, so cache misses overlap."""
    members = np.zeros(groups.size[group_ids].sum() + padding, np.int64)
    last_indices = np.empty(_INTERLEAVED_LISTS, np.int64)
    cursors = np.empty(_INTERLEAVED_LISTS, np.int64)
    end = 0
    for start in range(0, len(group_ids), _INTERLEAVED_LISTS):
        lane_count = min(_INTERLEAVED_LISTS, len(group_ids) - start)
        max_size = 0
        for lane in range(lane_count):
            group = group_ids[start + lane]
            end += groups.size[group]
            last_indices[lane] = end - 1
            cursors[lane] = groups.head[group]
            max_size = max(max_size, groups.size[group])
        for step in range(max_size):
            for lane in range(lane_count):
                if cursors[lane] != NONE:
                    members[last_indices[lane] - step] = cursors[lane]
                    cursors[lane] = groups.next_member[cursors[lane]]
    return members


@njit(cache=True, nogil=True)
def _move_members(groups: Groups, members: Ints, targets: Ints) -> None:
    for index in range(len(members)):
        member = members[index]
        source = groups.group[member]
        if source != NONE:
            previous_member = groups.previous_member[member]
            next_member = groups.next_member[member]
            if previous_member == NONE:
                groups.head[source] = next_member
            else:
                groups.next_member[previous_member] = next_member
            if next_member != NONE:
                groups.previous_member[next_member] = previous_member
            groups.size[source] -= 1
            groups.group[member] = NONE
        if targets[index] != NONE:
            insert_member(groups, member, targets[index])
