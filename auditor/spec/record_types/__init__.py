"""What one record may be. A new type subclasses `RecordType`, and needs no entry here."""

from auditor.spec.record_types.ball import Ball
from auditor.spec.record_types.base import FAR, RecordType
from auditor.spec.record_types.columns import Columns, record_type
from auditor.spec.record_types.integer import Integer
from auditor.spec.record_types.one_of import OneOf
from auditor.spec.record_types.real import Real

__all__ = ["FAR", "Ball", "Columns", "Integer", "OneOf", "Real", "RecordType", "record_type"]
