"""The places in a plan where an adapter may differ from the base.

Each adapter has a table, in which a norm or a vector takes one slot, and a linear one for each part.
"""

from budwood.backends.operations import Linear, Norm, Vector

Site = Linear | Norm | Vector
NO_SLOT = -1


class Sites(dict[Site, int]):
    """The first slot of each site."""

    slot_count = 0

    def add(self, site: Site | None) -> int:
        """Gives its first slot."""
        if site is None:
            return NO_SLOT
        if site not in self:
            self[site] = self.slot_count
            self.slot_count += len(site.outputs) if isinstance(site, Linear) else 1
        return self[site]
