"""HTTP: each protocol is a translation onto `Model`."""
