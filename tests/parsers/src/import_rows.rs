//! A file to import. The input's first byte chooses the flags, and its second the namespace's format
//! and whether to read the file gzipped too.

use std::io::{Cursor, Write};
use std::rc::Rc;
use std::sync::LazyLock;

use flate2::Compression;
use flate2::write::GzEncoder;
use foreshore_files::{Notify, Options, Reader, Source};
use foreshore_model::ErrorKind::Invalid;
use foreshore_model::item_json::write_item;
use foreshore_model::{Expiry, Format, Item, Namespace, Op, Value, json};

use crate::samples::{NOW, stock};
use crate::{Budget, Parser, accepted};

pub const IMPORT_ROWS: Parser = Parser { seeds, check };

/// A row of two bytes is held, with room for its cells, while the header is looked for.
const BUDGET: Budget = Budget { fixed: 1 << 20, per_byte: 512 };
const GZIP_MARK: &[u8] = b"\x1f\x8b";
/// The most that deflate can shrink anything by.
const GZIP_RATIO: usize = 1032;
/// Only a small file that inflates has more.
const MOST_ROWS: usize = 2_000;

const AS_BYTES: u8 = 1;
const GZIPPED_TOO: u8 = 2;

/// Flags, and a file that they suit.
const FILES: [(&str, &str); 14] = [
    (
        "",
        r#"{"id":"a","key":"k","value":[1],"value_text":"[\n1]","timestamp":5,"version":"v"}
{"id":"b","key_base64":"/w==","value_base64":"MQ==","vector":[0.5,-2],"expires_at":"2031-01-01"}"#,
    ),
    ("--id=id", "id,Shop Name,,note\r\n1,\"a, \"\"b\"\"\",,\"x\ny\"\r\n2,Café €,,\r\n"),
    ("--id=id,n --key=k --number=n", "Report\n\nid;k;n\na;x;1.234,5\nb;y;(2,50)\nc;;-3e2\n"),
    (
        "--id=id --number=n --null=NA --totals=skip",
        "sep=|\nid|n|m\na|$1,200.50|1\nb|NA|2\nTotal||3\n",
    ),
    ("--id=id --timestamp=at", "id\tat\na\t2026-03-04T05:06:07.5+01:00\nb\t1767225600\n"),
    (
        "--id=id --timestamp=at --date-order=dmy --time-zone=+05:30",
        "id,at\na,03/04/2026 5:06 PM\nb,4 Mar 2026 23:59:60 UTC\nc,31.12.99\n",
    ),
    ("--id=id --timestamp=at --timestamp-unit=excel", "id,at\na,46023.25\nb,45000\n"),
    ("--id=id --vector=v,w --trim", "id, v, w\na, \"[1, 2.5]\", 3\nb, [1. 2.], 4\nc, , \n"),
    ("--id=id --delete-when=n>1 --pad-rows --decimal=comma", "id;n;x\na;1,5\nb;0;y\n"),
    ("--id=id --columns=id,n --no-quotes --encoding=shift_jis", "a,\"1\nb,2\n"),
    (
        "--id=id --number=n --timestamp=at --delete-when=gone=true",
        "// rows\n{\"id\":1,\"n\":\"1,200.5\",\"at\":1767225600000}\n\
         {\"id\":\"b\",\"at\":\"2026-01-02\",\"gone\":true}\n{'id': None}\n",
    ),
    (
        "--id=id --vector=v",
        "[\n {\"id\": \"a\",\n  \"v\": [1, 2]},\n {\"id\": \"\\u00e9\", \"o\": {}}\n]",
    ),
    ("--id=id --text=t --skip-lines=1", "a,b\nid;n;t;zip\na;1.234,5;1;01234\nb;-2;2;9\n"),
    (
        "",
        "id,key,timestamp,n,value.id,value,expires_at,vector\n\
         '-a,base64:/w==,2026-01-01T00:00:00Z,1.5,7,\"{\"\"id\"\":\"\"7\"\"}\",,[1]\n",
    ),
];

static OPTIONS: LazyLock<[Options; FILES.len()]> = LazyLock::new(|| {
    #[derive(clap::Parser)]
    struct Command {
        #[command(flatten)]
        options: Options,
    }

    FILES.map(|(flags, _)| {
        let words = std::iter::once("import").chain(flags.split_whitespace());
        <Command as clap::Parser>::parse_from(words).options
    })
});

fn seeds() -> Vec<Vec<u8>> {
    let plain = |(choice, (_, file)): (u8, (&str, &str))| [&[choice, 0], file.as_bytes()].concat();
    let (export, table) = (FILES[0].1.as_bytes(), FILES[1].1);
    let utf16 = Vec::from_iter(table.encode_utf16().flat_map(u16::to_le_bytes));
    let others = [
        [&[0, AS_BYTES], export].concat(),
        [&[1, GZIPPED_TOO, 0xff, 0xfe], &utf16[..]].concat(),
        [&[1, 0], &gzip(table.as_bytes())[..]].concat(),
        b"\x01\0id\ntea\ncaf\xe9\n".into(),
    ];
    (0..).zip(FILES).map(plain).chain(others).collect()
}

fn gzip(file: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(file).unwrap();
    encoder.finish().unwrap()
}

fn check(input: &[u8]) -> bool {
    let Some(([choice, switches], file)) = input.split_first_chunk() else { return false };
    let options = &OPTIONS[usize::from(*choice) % OPTIONS.len()];
    let format = if switches & AS_BYTES == 0 { Format::Json } else { Format::Bytes };
    let ops = import(file, options, format);
    if switches & GZIPPED_TOO != 0 && !file.starts_with(GZIP_MARK) {
        assert_eq!(import(&gzip(file), options, format), ops);
    }
    let items = Vec::from_iter(ops.iter().filter_map(stored));
    let mut export = Vec::new();
    for item in &items {
        assert!(format == Format::Bytes || json::validate(&item.value).is_ok(), "{item:?}");
        write_item(&mut export, item, format);
        export.push(b'\n');
    }
    let again = import(&export, &Options::default(), format);
    assert_eq!(Vec::from_iter(again.iter().filter_map(stored)), items, "an export loses something");
    !ops.is_empty()
}

/// The operations of the good rows.
pub fn import(file: &[u8], options: &Options, format: Format) -> Vec<Op> {
    let (namespace, notify) = (Namespace { format, ..stock() }, Rc::new(drop) as Notify);
    let most_text = file.len() * if file.starts_with(GZIP_MARK) { GZIP_RATIO } else { 1 };
    let source = Source::pipe(Cursor::new(file.to_vec()));
    let opened = BUDGET.hold(most_text, || Reader::open(source, &namespace, options, &notify));
    let Some(mut reader) = accepted(opened, Invalid) else { return Vec::new() };
    accepted(BUDGET.hold(most_text, || reader.check(false)), Invalid);

    let (mut ops, mut last_line) = (Vec::new(), 1);
    for rows in 0..MOST_ROWS {
        let row = accepted(BUDGET.hold(most_text, || reader.next_op()), Invalid);
        let Some((origin, op)) = row.flatten() else { break };
        assert!(rows < most_text, "there are more rows than bytes");
        assert!((last_line..=most_text as u64).contains(&origin.line), "{origin:?}");
        assert!(origin.end <= file.len() as u64, "{origin:?}");
        last_line = origin.line;
        ops.extend(accepted(op, Invalid).inspect(|op| op.validate().unwrap()));
    }
    ops
}

/// The item that a put would leave.
fn stored(op: &Op) -> Option<Item> {
    let Op::Put(put) = op.clone() else { return None };
    let Value::Inline(value) = put.value else { panic!("nothing was uploaded") };
    Some(Item {
        id: put.id,
        key: put.key,
        value,
        timestamp: put.timestamp.unwrap_or(NOW),
        expires_at: if let Some(Expiry::At(time)) = put.expiry { Some(time) } else { None },
        vector: put.vector,
        ..Item::default()
    })
}
