"""What the scheduler needs from each kind of store. docs/internals/adding-state.md has the recipe for a new one."""

from typing import Any, Protocol

from unstall.engine.sequence import Sequence
from unstall.engine.state.pool import PagePool


class Manager(Protocol):
    """Gives out the room in the stores of one kind, and counts it in a unit of its own, such as pages.

    It touches no tensor. Nor need it survive an interrupt or a failed step: the scheduler then makes a new one.
    Unless a method says otherwise, `Sequence.stored` and `Sequence.prefixes` are as they were before the change.
    """

    pool: PagePool

    @property
    def available(self) -> int:
        """The units that no sequence holds."""

    def held(self, sequence: Sequence) -> int: ...

    def freed_by(self, victims: list[Sequence], sequence: Sequence) -> int:
        """The most by which the sequence's shortfall could shrink if all the victims were released."""

    def room_to_stay(self) -> int:
        """The available units that can be promised to sequences for as long as they run."""

    def needed_to_stay(self, length: int, guesses: int) -> int:
        """The units that a sequence of this length holds between two steps, if it may take back its last `guesses`."""

    def reach(self, sequence: Sequence) -> int:
        """The length past which the next step must not take the sequence. More than `stored`."""

    def shortfall(self, sequence: Sequence, length: int) -> int:
        """How many more units than are available `reserve` would take. Negative if some would be left."""

    def reserve(self, sequence: Sequence, length: int) -> int:
        """Let the sequence write from `stored` up to `length`, or up to its reach, without harm to any other.

        Returns how far it may now write without asking again, unless it is first rewound or forked.
        """

    def describe(self, sequences: list[Sequence], fields: dict[str, Any]) -> None:
        """Add to the next `Step`'s fields where these sequences' state is, and any copies that must come first."""

    def can_rewind(self, sequence: Sequence, position: int) -> bool:
        """Whether it, or a fork of it, could go on from here. If any manager refuses, it computes its tokens again."""

    def rewind(self, sequence: Sequence, position: int) -> None: ...

    def fork(self, child: Sequence, parent: Sequence, position: int) -> None:
        """The child holds nothing yet."""

    def release(self, sequence: Sequence) -> None:
        """The sequence may hold nothing."""


class PageManager(Manager, Protocol):
    """Of stores that keep each position, so that a later prompt could start at the end of any page."""

    def advance(self, sequence: Sequence, first_new: int) -> None:
        """More full pages are now final. Their prefixes, from `first_new` on, have just been named."""

    def longest_prefix(self, sequence: Sequence, prefixes: list[int]) -> int:
        """The most of these prefixes after which the sequence could start, from what is remembered."""

    def adopt_prefix(self, sequence: Sequence, prefixes: list[int]) -> None:
        """Skip to the end of the last of these, which `longest_prefix` has just allowed."""
