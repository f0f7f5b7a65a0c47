"""Earlier builds: their names and pins, and what a training run has read of them."""
