"""The calculator page: its form, its answers, a local server for it, and its export as a static site."""
