"""Inference Endpoints: the format of its bodies, which TGI shares, and a handler for it."""
