"""The places in a plan where an adapter may differ from the base.

A site is a norm or a linear. Each adapter has a table, in which a norm takes one slot and a linear one for each part.
"""

from budwood.backends.interface import Linear, Norm

Site = Linear | Norm
NO_SLOT = -1


class Sites(dict[Site, int]):
    """The first slot of each site."""

    slot_count = 0

    def add(self, site: Site | None) -> int:
        """Gives its first slot."""
        if site is None:
            return NO_SLOT
        self[site] = self.slot_count
        self.slot_count += len(site.parts) if isinstance(site, Linear) else 1
        return self[site]
