"""Models and evaluations. The stages import no torch: they hand the work to child processes."""
