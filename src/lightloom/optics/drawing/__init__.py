"""Circuit diagrams. `layout` positions the gates; `text` and `figure` render them.

Only `figure` and `canvas` import matplotlib.
"""
