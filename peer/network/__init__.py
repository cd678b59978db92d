"""gRPC links, TLS and discovery."""
