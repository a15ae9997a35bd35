"""One transformer, written against the back ends' operations. Model families are data."""
