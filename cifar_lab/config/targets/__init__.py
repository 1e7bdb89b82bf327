"""A `_target_`: finding what it names, whether it is trusted, and building it."""
