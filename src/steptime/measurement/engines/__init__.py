"""The generation engines that can be measured, one module each. Importing them loads no torch."""
