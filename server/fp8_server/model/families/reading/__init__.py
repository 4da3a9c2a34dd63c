"""What the families share: reading the parts of config.json that they spell alike, and accounting for the rest."""
