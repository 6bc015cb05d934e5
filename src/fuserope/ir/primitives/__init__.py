"""The one table of primitives. An entry holds all there is to know about one; see `entry`."""

from fuserope.ir.primitives import arithmetic, basic, formulas, logic, movement
from fuserope.ir.primitives.entry import Primitive

PRIMITIVES: dict[str, Primitive] = {
    **basic.ENTRIES,
    **movement.ENTRIES,
    **arithmetic.ENTRIES,
    **logic.ENTRIES,
    **formulas.ENTRIES,
}
