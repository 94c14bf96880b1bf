"""Reads the small JSON files in which one run of Memtrade leaves something for the next."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.text import decode_text

Record = TypeVar("Record", bound=BaseModel)


class _Versioned(BaseModel):
    version: int = 1


def read_record(
    file: Path, model: type[Record], newest_version: int, *, if_damaged: str
) -> Record | None:
    """None if there is no such file. `if_damaged` is the remedy to give for one that is."""
    try:
        text = decode_text(file.read_bytes())
        # The version is read alone, or a newer layout would pass for damage and be deleted.
        version = _Versioned.model_validate_json(text).version
        if version > newest_version:
            raise InvalidInput(
                f"{file} is from a newer Memtrade (format {version}, and this one reads up to "
                f"{newest_version}); upgrade this one"
            )
        return model.model_validate_json(text)
    except FileNotFoundError:
        return None
    except ValidationError as error:
        raise InvalidInput(f"{file} is damaged; {if_damaged}") from error
