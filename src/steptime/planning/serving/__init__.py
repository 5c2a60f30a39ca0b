"""Plans a fleet of servers: estimates rank the layouts, and simulations size and judge the most promising."""
