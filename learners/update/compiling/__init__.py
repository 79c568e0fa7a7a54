"""An update as one traced graph: compiled, or on a GPU replayed as it is."""
