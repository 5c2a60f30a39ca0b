"""Says why a training run is slower than it could be, and what to change."""
