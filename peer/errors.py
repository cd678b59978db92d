"""Every error that peer raises on purpose."""


class PeerError(Exception):
    """Base of all of peer's errors."""


class UsageError(PeerError):
    """A wrong call, setting or input file. Commands exit with status 2."""


class RefusedError(PeerError):
    """The listed peers turned this one away."""


class PeerTimeoutError(PeerError, TimeoutError):
    """A call's `timeout` ran out."""


class ProtocolError(PeerError):
    """The other end sent something that no correct peer sends."""
