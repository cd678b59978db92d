"""Messages generated from proto/peer/wire/peer.proto."""
