"""Writers of other trainers' token files, for tests and benchmarks that need more than the owners' own samples."""

import json
import struct

import numpy as np

EOS, VOCABULARY = 299, 300
DOCUMENTS = [[5, 130, 7], [1], [298, 0, 0, 17, 200], [64] * 300, [9, 8]]
TEXTS = ["paper", "çay 音", "stone"]


def megatron(prefix, documents, dtype=np.uint16):
    """Each document is a list of sequences."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    sequences = [np.asarray(sequence, dtype) for document in documents for sequence in document]
    lengths = np.array([len(each) for each in sequences], np.int32)
    offsets = (np.cumsum(lengths, dtype=np.int64) - lengths) * np.dtype(dtype).itemsize
    borders = np.cumsum([0, *map(len, documents)], dtype=np.int64)
    code = {"uint16": 8, "int32": 4, "int64": 5}[np.dtype(dtype).name]
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, len(lengths), len(borders))
    prefix.with_name(f"{prefix.name}.idx").write_bytes(
        header + lengths.tobytes() + offsets.tobytes() + borders.tobytes()
    )
    prefix.with_name(f"{prefix.name}.bin").write_bytes(b"".join(each.tobytes() for each in sequences))
    return prefix


def llm_c(path, tokens):
    path.parent.mkdir(parents=True, exist_ok=True)
    header = np.zeros(256, np.int32)
    header[:3] = 20240520, 1, len(tokens)
    path.write_bytes(header.tobytes() + np.array(tokens, np.uint16).tobytes())


def example_class():
    """`tf.train.Example`, for the protobuf library itself to write and parse."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

    def field(name, number, kind, label="OPTIONAL"):
        of = f"type: TYPE_{kind}" if kind.isupper() else f'type: TYPE_MESSAGE type_name: ".{kind}"'
        return f'field {{ name: "{name}" number: {number} label: LABEL_{label} {of} }}'

    lists = {"bytes_list": ("Bytes", "BYTES"), "float_list": ("Floats", "FLOAT"), "int64_list": ("Integers", "INT64")}
    messages = {name: field("value", 1, kind, "REPEATED") for name, kind in lists.values()} | {
        "Feature": " ".join(field(key, number, name) for number, (key, (name, _)) in enumerate(lists.items(), 1)),
        "Features": field("feature", 1, "Features.FeatureEntry", "REPEATED")
        + f'nested_type {{ name: "FeatureEntry" {field("key", 1, "STRING")} {field("value", 2, "Feature")} '
        + "options { map_entry: true } }",
        "Example": field("features", 1, "Features"),
    }
    text = " ".join(f'message_type {{ name: "{name}" {fields} }}' for name, fields in messages.items())
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(f'name: "example" syntax: "proto3" {text}', descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def tf_examples(rows):
    """A row's values are texts, or lists of integers or floats."""
    example = example_class()
    for row in rows:
        message = example()
        for name, values in row.items():
            feature = message.features.feature[name]
            if isinstance(values, str):
                feature.bytes_list.value.append(values.encode())
            else:
                (feature.float_list if values and isinstance(values[0], float) else feature.int64_list).value.extend(
                    values
                )
        yield message.SerializeToString()


def array_record(path, records, options="group_size:1"):
    from array_record.python.array_record_module import ArrayRecordWriter

    path.parent.mkdir(parents=True, exist_ok=True)
    writer = ArrayRecordWriter(str(path), options)
    for record in records:
        writer.write(record)
    writer.close()
    return path


def mds(folder, shards, encoding="ndarray:uint16"):
    """Each shard is a list of the values of one column, `tokens`: arrays, or bytes for another encoding."""
    folder.mkdir(parents=True, exist_ok=True)
    described = []
    for number, values in enumerate(shards):
        if encoding.startswith("ndarray"):
            values = [struct.pack("<BI", 1 << 2 | 2, len(each)) + each.tobytes() for each in values]
        samples = [struct.pack("<I", len(each)) + each for each in values]
        offsets = 4 * (len(samples) + 2) + np.cumsum([0, *map(len, samples)])
        data = np.array([len(samples), *offsets], np.uint32).tobytes() + b"".join(samples)
        (folder / (name := f"shard.{number:05}.mds")).write_bytes(data)
        columns = {"column_names": ["tokens"], "column_encodings": [encoding], "column_sizes": [None]}
        about = {"format": "mds", "version": 2, "samples": len(samples), "compression": None, "hashes": []}
        files = {"raw_data": {"basename": name, "bytes": len(data), "hashes": {}}, "zip_data": None, "size_limit": None}
        described.append(columns | about | files)
    (folder / "index.json").write_text(json.dumps({"version": 2, "shards": described}))
    return folder
