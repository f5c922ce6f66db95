"""PCD and PLY files in every encoding, and the size limits of the file readers."""

import struct
import tracemalloc

import numpy as np
import pytest

from depth_completion_ros.errors import InputError
from depth_completion_ros.io.image_files import read_rgb
from depth_completion_ros.io.scan_files import read_scan, read_scan_fields

ROWS = np.array([[0.25, 1.5, -2, 3], [0.5, 4, 5.25, 6]], np.float32)  # time, x, y, z
PCD_HEADER = (
    "VERSION .7\nFIELDS time X Y Z\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1\nWIDTH 2\nHEIGHT 1\nPOINTS 2\n"
)
ASCII_ROWS = "0.25 1.5 -2 3\n0.5 4 5.25 6\n"


def build_ply(encoding, body, value_type="float"):
    properties = "".join(f"property {value_type} {name}\n" for name in ("time", "x", "y", "z"))
    return (
        f"ply\nformat {encoding} 1.0\ncomment a scan\nelement vertex 2\n{properties}end_header\n".encode()
        + body
    )


FILES = {
    "text.pcd": f"# a scan\n{PCD_HEADER}DATA ascii\n{ASCII_ROWS}".encode(),
    "windows.PCD": f"{PCD_HEADER}DATA ascii\n{ASCII_ROWS}\n".replace("\n", " \r\n")
    .replace(" -", "\t-")
    .encode(),
    "binary.pcd": f"{PCD_HEADER}DATA binary\n".encode() + ROWS.tobytes(),
    "text.ply": build_ply("ascii", ASCII_ROWS.encode()),
    "windows.ply": build_ply("ascii", ASCII_ROWS.encode()).replace(b"\n", b"\r\n"),
    "little.ply": build_ply("binary_little_endian", ROWS.tobytes()),
    "big.ply": build_ply("binary_big_endian", ROWS.astype(">f8").tobytes(), "double"),
}


@pytest.mark.parametrize("name", FILES)
def test_read_scan_reads_fields_and_rejects_truncated_file(tmp_path, name):
    if name.endswith("ply"):
        pytest.importorskip("trimesh")
    path = tmp_path / name
    path.write_bytes(FILES[name])
    assert np.array_equal(read_scan(path), ROWS[:, 1:])
    assert np.array_equal(read_scan_fields(path)["time"], ROWS[:, 0])
    path.write_bytes(FILES[name][:-16])
    with pytest.raises(InputError, match=name):
        read_scan(path)


def test_read_scan_decodes_compressed_pcd(tmp_path):
    pypcd4 = pytest.importorskip("pypcd4")
    rows = np.tile(ROWS[:, 1:], (100, 1))
    pypcd4.PointCloud.from_xyz_points(rows).save(tmp_path / "scan.pcd", pypcd4.Encoding.BINARY_COMPRESSED)
    assert np.array_equal(read_scan(tmp_path / "scan.pcd"), rows)


def test_read_scan_skips_pcd_padding_and_array_fields(tmp_path):
    header = "FIELDS x _ y _ z normal\nSIZE 4 1 4 1 4 4\nTYPE F U F U F F\nCOUNT 1 4 1 0 1 2\n"
    header += "POINTS 3\nDATA binary\n"
    rows = np.arange(18, dtype="<f4").reshape(3, 6)
    (tmp_path / "scan.pcd").write_bytes(header.encode() + rows.tobytes())
    assert np.array_equal(read_scan(tmp_path / "scan.pcd"), rows[:, [0, 2, 3]])


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
@pytest.mark.parametrize(
    "header",
    [
        "COLUMNS t x y z\nPOINTS 2\n",
        "FIELDS t x y z\nSIZE 4 4 4 4\nTYPE F F F F\nWIDTH 1\nHEIGHT 2\n",
        "FIELDS t _ x y z\nSIZE 4 1 4 4 4\nTYPE F U F F F\nCOUNT 1 0 1 1 1\n# comment\nWIDTH 2\nPOINTS 2\n",
    ],
)
def test_read_scan_accepts_incomplete_pcd_header(tmp_path, header, encoding):
    data = ASCII_ROWS.encode() if encoding == "ascii" else ROWS.tobytes()
    if encoding == "binary_compressed":
        pytest.importorskip("pypcd4")
        data = struct.pack("<IIB", 33, 32, 31) + ROWS.T.tobytes()  # one literal run of LZF
    (tmp_path / "scan.pcd").write_bytes(f"{header}DATA {encoding}\n".encode() + data)
    assert np.array_equal(read_scan(tmp_path / "scan.pcd"), ROWS[:, 1:])


def test_read_scan_rejects_float64_pcd_without_size(tmp_path):
    (tmp_path / "scan.pcd").write_bytes(
        b"FIELDS t x y z\nPOINTS 2\nDATA binary\n" + ROWS.astype("<f8").tobytes()
    )
    with pytest.raises(InputError, match="no SIZE"):
        read_scan(tmp_path / "scan.pcd")


def build_npy_header(shape):
    text = repr({"descr": "<f4", "fortran_order": False, "shape": shape}).encode()
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text


LARGE_PCD_HEADER = PCD_HEADER.replace(" 2\n", " 20000001\n")
# The header, the size in bytes and the expected error text of each file.
OVERSIZED_FILES = {
    "binary.ply": (build_ply("binary_big_endian", b"").replace(b"x 2", b"x 20000001"), 330e6, "20 million"),
    "ascii.ply": (build_ply("ascii", b"").replace(b"x 2", b"x 45000000"), 330e6, "20 million"),
    "trailing_data.ply": (FILES["text.ply"], 3e9, "past the limit"),
    "endless_header.ply": (b"ply\n", 330e6, "no end_header"),
    "binary.pcd": (f"{LARGE_PCD_HEADER}DATA binary\n".encode(), 330e6, "20 million"),
    "endless_header.pcd": (b"VERSION .7\n", 330e6, "no DATA"),
    "wide.pcd": (f"{PCD_HEADER}DATA binary\n".replace("COUNT 1", "COUNT 90000000").encode(), 330e6, "COUNT"),
    "compressed.pcd": (
        f"{PCD_HEADER}DATA binary_compressed\n".encode() + struct.pack("<II", 9, 1 << 31),
        1e3,
        "uncompressed size",
    ),
    "scan.bin": (b"", 330e6, "20 million"),
    "scan.npy": (build_npy_header((25_000_000, 3)), 330e6, "20 million"),
    "image.png": (b"\x89PNG", 700e6, "past the limit"),
}


@pytest.mark.parametrize("name", OVERSIZED_FILES)
def test_oversized_file_is_rejected_before_decoding(tmp_path, name):
    header, byte_count, expected_text = OVERSIZED_FILES[name]
    with (tmp_path / name).open("wb") as file:
        file.write(header)
        file.truncate(int(byte_count))  # a sparse file
    read_file = read_rgb if name.endswith(".png") else read_scan
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=expected_text):
            read_file(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()
