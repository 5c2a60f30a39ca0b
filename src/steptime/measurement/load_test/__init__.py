"""A load generator for servers that speak OpenAI's streaming API."""
