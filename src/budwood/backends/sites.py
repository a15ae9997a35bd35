"""The places in a plan where an adapter may differ from the base."""

from budwood.backends.interface import Linear, Norm


class Sites(dict[Linear | Norm, int]):
    """The first slot of each in an adapter's table. A norm takes one slot, and a linear one for each part."""

    slot_count = 0

    def add(self, site: Linear | Norm | None) -> int:
        """Gives its first slot, or -1 for none."""
        if site is None:
            return -1
        self[site] = self.slot_count
        self.slot_count += len(site.parts) if isinstance(site, Linear) else 1
        return self[site]
