"""From the command line and users' files to a Config, through Hydra."""
