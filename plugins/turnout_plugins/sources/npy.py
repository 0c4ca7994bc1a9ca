"""NumPy's .npy files."""

from pathlib import Path
from tokenize import TokenError

from numpy.lib import format as npy

from turnout.api import TokenFile, Tokenizer, TokenStream, UserError
from turnout_plugins.sources.headerless import open_headerless
from turnout_plugins.sources.shards import Shards


class Npy(Shards):
    """One-dimensional arrays of any integer dtype, memory-mapped."""

    suffixes = (".npy",)

    def open_file(self, path: Path, tokenizer: Tokenizer | None) -> TokenStream:
        with path.open("rb") as file:
            # OLMo's and Dolma's files have this suffix and no header.
            if self.dtype != "auto" and file.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
                return open_headerless(path, self.dtype, tokenizer)
        stream = open_npy(path)
        self.agree(path, stream.dtype)
        return stream


def open_npy(path: Path) -> TokenFile:
    if not path.stat().st_size:
        raise UserError(f"{path} is empty. Write it again with numpy.save.")
    with path.open("rb") as file:
        try:
            major, _ = npy.read_magic(file)
            shape, _, dtype = npy.read_array_header_1_0(file) if major == 1 else npy.read_array_header_2_0(file)
        except (ValueError, SyntaxError, TypeError, TokenError) as error:
            raise UserError(
                f"{path} is not a .npy file ({str(error)[:80]}). Write it with numpy.save, or, if it is bare "
                "ids with no header, give their dtype, as in {path: ..., dtype: uint16}."
            ) from error
        offset = file.tell()
    if dtype.kind not in "iu":
        raise UserError(f"{path} holds {dtype} values, and token ids are integers. Save it with an integer dtype.")
    if len(shape) != 1:
        raise UserError(f"{path} has shape {shape}, and tokens must be one-dimensional. Save array.reshape(-1).")
    return TokenFile(path, dtype, offset, shape[0])
