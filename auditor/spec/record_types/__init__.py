"""A record type says what one record may be. A new one subclasses `RecordType`."""

from auditor.spec.record_types.base import FAR, RecordType
from auditor.spec.record_types.standard import Ball, Columns, Integer, OneOf, Real, record_type

__all__ = ["FAR", "Ball", "Columns", "Integer", "OneOf", "Real", "RecordType", "record_type"]
