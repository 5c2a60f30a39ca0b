"""The training engines that steptime can run. Importing the registry loads no torch."""
