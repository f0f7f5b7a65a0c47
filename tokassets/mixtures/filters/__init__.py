"""The filters of mixtures. A new one is a class in a module here, and a line below.

They apply in this order, the filters of documents before those of groups. A document that several
would leave out is counted under the first.
"""

from tokassets.mixtures.filters.base import list_filter
from tokassets.mixtures.filters.conditions import ConditionFilter
from tokassets.mixtures.filters.contamination import Contaminated
from tokassets.mixtures.filters.copies import CopiesOfBorrowed, Duplicates, Excluded
from tokassets.mixtures.filters.lengths import LengthBound
from tokassets.mixtures.filters.near_copies import NearCopies
from tokassets.mixtures.filters.takedowns import CopiesOfListed

list_filter(Contaminated)
list_filter(LengthBound)
list_filter(ConditionFilter)
list_filter(CopiesOfListed)
list_filter(Excluded)
list_filter(Duplicates)
list_filter(CopiesOfBorrowed)
list_filter(NearCopies)
