"""Explains why two ranks cannot work together."""

from headway.v1.common_pb2 import Fingerprint


def differences(here: Fingerprint, there: Fingerprint) -> str:
    """Names each field that differs, with both values; empty if none does."""
    return ", ".join(
        f"{field.name.replace('_', ' ')} {getattr(here, field.name)} against "
        f"{getattr(there, field.name)}"
        for field in Fingerprint.DESCRIPTOR.fields
        if getattr(here, field.name) != getattr(there, field.name)
    )
