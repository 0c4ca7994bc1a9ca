import gzip
import os
import pickle
import resource
import struct

import numpy as np
import pytest

from tests.support.data import all_tokens, batches_of, opened, write_datatrove, write_llmc, write_megatron, write_npy
from turnout import UserError
from turnout.data.tokenizer import ByteTokenizer

IDS = np.random.default_rng(0).integers(0, 120, 300)


@pytest.mark.parametrize("dtype", ["u1", "i1", "<u2", ">u2", "<i4", ">i8", "<u8"])
def test_npy_of_any_integer_dtype(tmp_path, dtype):
    assert all_tokens(write_npy(tmp_path / "ids.npy", IDS, dtype)) == IDS.tolist()


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros(9), "float64 values"),
        (np.array([1, "a"], object), "object values"),
        (np.zeros((3, 9), int), r"shape \(3, 9\)"),
        (np.zeros(0, int), "is empty"),
        (np.array([1, 2, -100, 3, 4, 5]), "token 2: the id -100 is outside"),
        (np.array([1, 2, 3, 4, 2**32 + 1]), "token 4: the id 4294967297 is outside"),
        (np.array([1, 2**64 - 1], np.uint64), "the id 18446744073709551615 is outside"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, array, message):
    np.save(tmp_path / "ids.npy", array)
    with pytest.raises(UserError, match=message):
        opened(tmp_path / "ids.npy")


def test_nanogpt_files_are_uint16(tmp_path):
    ids = IDS * 500
    ids.astype("<u2").tofile(tmp_path / "train.bin")
    assert all_tokens(tmp_path / "train.bin") == ids.tolist()


@pytest.mark.parametrize("scale", [1, 400, 2000])
@pytest.mark.parametrize("dtype", ["uint32", "int64"])
def test_wider_ids_without_a_header_are_never_cut_in_two(tmp_path, dtype, scale):
    path = tmp_path / "train.bin"
    (IDS * scale).astype(dtype).tofile(path)
    with pytest.raises(UserError, match="Give its dtype"):
        opened(path)
    assert all_tokens({"path": path, "dtype": dtype}) == (IDS * scale).tolist()


@pytest.mark.parametrize(("dtype", "padding"), [("<u4", 0), ("<i8", 0), ("<i4", -100), ("<i8", -1), (">u4", 0)])
def test_padding_does_not_hide_wider_ids(tmp_path, dtype, padding):
    rows = np.full((3, 20_000), padding)
    rows[2, -30:] = IDS[:30] * 40 + 1
    rows.astype(dtype).tofile(tmp_path / "rows.bin")
    with pytest.raises(UserError, match="Give its dtype"):
        opened(tmp_path / "rows.bin")


@pytest.mark.parametrize("name", ["ids.tok", "ids", "ids.npy", "ids.ds"])
def test_bare_ids_under_any_suffix_are_read_given_their_dtype(tmp_path, name):
    (IDS * 1000).astype("<u4").tofile(tmp_path / name)
    (tmp_path / "README.md").write_text("Some ids.")
    with pytest.raises(UserError, match="dtype"):
        opened(tmp_path)
    assert all_tokens({"path": tmp_path, "dtype": "uint32"}) == (IDS * 1000).tolist()


@pytest.mark.parametrize(
    ("content", "format"),
    [
        (gzip.compress(IDS.tobytes(), mtime=0), "a gzip file"),
        (pickle.dumps(IDS), "a pickle"),
        (b'{"text": "Some words that are not token ids at all."}\n' * 4, "text"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00", "a Git LFS pointer"),
        (struct.pack("<4I", 2, 16, 316, 616) + IDS.astype("<u2").tobytes(), "a LitData chunk"),
        (struct.pack("<2i", 20240522, 1).ljust(2048, b"\0"), "an llm.c model or evaluation file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_in_a_bin_file_is_named(tmp_path, content, format):
    (tmp_path / "a.bin").write_bytes(content)
    with pytest.raises(UserError, match=f"a.bin looks like {format}"):
        opened(tmp_path / "a.bin")


def test_lit_gpt_chunks_are_read_without_their_headers(tmp_path):
    for name, code, dtype, ids in (("a", 8, "<u2", IDS[:100]), ("b", 4, "<i4", IDS[100:])):
        header = b"LITPKDS" + struct.pack("<QBQ", 1, code, len(ids))
        (tmp_path / f"{name}.bin").write_bytes(header + ids.astype(dtype).tobytes())
    assert all_tokens(tmp_path) == IDS.tolist()


@pytest.mark.parametrize(("dtype", "scale"), [("uint16", 1), ("int32", 1000)])
def test_a_megatron_pair_is_read_by_any_of_its_names_and_knows_its_documents(tmp_path, dtype, scale):
    ids = IDS * scale
    write_megatron(tmp_path / "a", [[ids[:7], ids[7:20]], [], [ids[20:100]]], dtype)
    write_megatron(tmp_path / "b", [[ids[100:130]], [ids[130:]]], dtype)
    assert all_tokens(tmp_path / "a") == all_tokens(tmp_path / "a.bin") == ids[:100].tolist()
    assert all_tokens(tmp_path) == ids.tolist()
    assert opened(tmp_path).train[0].stream.document_ends.tolist() == [20, 100, 130, 300]
    with pytest.raises(UserError, match=r"Name the \.bin file"):
        opened(tmp_path / "a.idx")
    with pytest.raises(UserError, match=f"its ids are {dtype}, not int64"):
        opened({"path": tmp_path, "dtype": "int64"})
    os.truncate(tmp_path / "a.bin", 40)
    with pytest.raises(UserError, match="should hold 100 tokens"):
        opened(tmp_path)


@pytest.mark.parametrize("missing", ["nothing", "index", "metadata"])
@pytest.mark.parametrize("width", [2, 4])
def test_datatrove_files_have_the_width_that_either_side_file_gives(tmp_path, width, missing):
    write_datatrove(tmp_path / "00000_shuffled.ds", np.split(IDS[:100], [30]), width)
    write_datatrove(tmp_path / "00001_shuffled.ds", np.split(IDS[100:], [50]), width)
    for path in tmp_path.glob(f"*.{missing}"):
        path.unlink()
    assert all_tokens(tmp_path) == IDS.tolist()
    ends = opened(tmp_path).train[0].stream.document_ends
    assert ends is None if missing == "index" else ends.tolist() == [30, 100, 150, 300]


@pytest.mark.parametrize("replaced", [False, True])
def test_a_file_that_is_rewritten_during_a_run_is_noticed(tmp_path, replaced):
    os.utime(path := write_npy(tmp_path / "a.npy", IDS), (0, 0))
    data = opened(path)
    write_npy(tmp_path / "b.npy" if replaced else path, IDS[::-1]).replace(path)
    with pytest.raises(UserError, match=r"a\.npy changed while it was being read"):
        list(batches_of(data, range(1, 2)))


def test_a_large_tokenizer_makes_a_file_without_a_header_ambiguous(tmp_path):
    IDS.astype("<u2").tofile(tmp_path / "train.bin")
    large = ByteTokenizer()
    large.vocab_size = 128_256
    with pytest.raises(UserError, match="do not fit in uint16"):
        opened(tmp_path / "train.bin", model_tokenizer=large)


def test_llmc_shards_are_one_stream_without_their_headers(tmp_path):
    write_llmc(tmp_path / "web_train_01.bin", IDS[:101])
    write_llmc(tmp_path / "web_train_02.bin", IDS[101:] + 100_000, magic=20240801, version=7, dtype="<u4")
    write_llmc(tmp_path / "web_val_00.bin", IDS)
    expected = np.concatenate([IDS[:101], IDS[101:] + 100_000])
    data = opened(tmp_path / "web_train_*.bin", "data.shuffle=false", "train.global_batch=74")
    (batch,) = batches_of(data, range(1, 2))
    assert batch.tokens.flatten().tolist() == expected[:296].tolist()
    with pytest.raises(UserError, match="both training and held-out files"):
        opened(tmp_path)


def test_other_files_in_a_folder_of_shards_are_announced(tmp_path):
    write_llmc(tmp_path / "a.bin", IDS)
    (tmp_path / "meta.pkl").write_bytes(b"never read")
    assert "left out 1 file(s) that are not its data: meta.pkl" in opened(tmp_path).notes[0]


@pytest.mark.parametrize(("write", "name"), [(write_llmc, "a.bin"), (write_npy, "a.npy")])
def test_a_file_that_is_cut_short_is_refused(tmp_path, write, name):
    path = write(tmp_path / name, IDS)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(UserError, match=r"should hold 300 tokens.*cut short"):
        opened(path)


def test_a_file_that_shrinks_during_a_run_is_an_error_and_not_a_bus_fault(tmp_path):
    data = opened(write_npy(tmp_path / "a.npy", np.zeros(10_000)))
    (tmp_path / "a.npy").write_bytes(b"")
    with pytest.raises(UserError, match="changed while it was being read"):
        list(batches_of(data, range(1, 2)))


def test_an_array_under_the_wrong_suffix_is_not_read_as_ids(tmp_path):
    path = write_npy(tmp_path / "a.npy", IDS).rename(tmp_path / "a.bin")
    with pytest.raises(UserError, match=r"looks like a \.npy file"):
        opened(path)
    assert all_tokens({"path": path, "source": "npy"}) == IDS.tolist()


def test_more_shards_than_the_process_may_open(tmp_path):
    for number in range(600):
        write_llmc(tmp_path / f"{number:03}.bin", [number] * 3)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (400, hard))
    try:
        assert all_tokens(tmp_path) == np.arange(600).repeat(3).tolist()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
