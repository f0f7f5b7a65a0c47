"""The engines that turn texts into ids, and the probe that admits a fast one."""
