//! Splitting CSV into rows and cells.

use super::*;

#[test]
fn cells_of_text_are_stored_as_they_were() {
    assert_eq!(
        values(CLEAN, FLAGS),
        [
            r#"{"sku":"007","shop name":"Café €","price":1234.5}"#,
            r#"{"sku":"NA","shop name":"a, \"b\"","price":-3}"#
        ]
    );
    assert_eq!(
        values("id,a,b,c\n9007199254740993, x ,\"1\r\n2\",\n", "--id id"),
        [r#"{"id":"9007199254740993","a":" x ","b":"1\r\n2","c":""}"#]
    );
}

#[test]
fn any_layout_gives_the_same_items() {
    for file in [
        &CLEAN.replace('\n', "\r\n"),
        &CLEAN.replace('\n', "\r"),
        CLEAN.trim_end(),
        &CLEAN.replace('\n', ",,\n"),
        &CLEAN.replace('\n', "\n\n  \n,,\n"),
        &CLEAN.replace("5\n", "5,\n").replace("3\n", "3,\n"),
        &CLEAN.replace("sku,shop name,price", "SKU ,Shop  Name , PRICE"),
        &CLEAN.replace("\nNA", "\n\u{feff}sku,shop name,price\nNA"),
        &format!("Stock report,,\n,,\n{CLEAN}"),
        &format!("# \"Exported\nStock\nSKU:,all\n{CLEAN}"),
        &format!("```csv\n{CLEAN}```\n"),
        &format!("{CLEAN}\x1a"),
        "sku, shop name, price\n007, Café €, 1234.5\nNA, \"a, \"\"b\"\"\" , -3\n",
        "sku;shop name;price\n007;Café €;1.234,5\nNA;\"a, \"\"b\"\"\";-3\n",
        "sku\tshop name\tprice\n007\tCafé €\t1,234.5\nNA\ta, \"b\"\t(3)\n",
        "sep=^\r\nsku^shop name^price\n007^Café €^1234.5\nNA^a, \"b\"^-3\n",
        "\"sku\"|\"shop name\"|\"price\"\n\"007\"|\"Café €\"|\"1234.5\"\nNA|a, \"b\"|-3\n",
    ] {
        assert_eq!(ops(file, FLAGS), ops(CLEAN, FLAGS), "{file:?}");
    }
}

#[test]
fn stray_quotes_do_not_hide_the_rows_between_them() {
    for delimiter in ["\t", ",", ";"] {
        let file = "id|title\n1|\"big\n2|plain, I think\n3|15\"\n".replace('|', delimiter);
        assert_stopped(&file, "--id id", 2, "--no-quotes");
        assert_eq!(outline(&file, "--id id --quotes"), "1");
    }
    assert_eq!(outline("id\tt\n1\t\"big\n2\tx\n3\t15\"\n", "--id id --no-quotes"), "1 2 3");
    assert_eq!(outline("id,at\n1,\"12 Main St\nSpringfield, IL\"\n", "--id id"), "1");
    assert_eq!(outline("text,id\n\"Hello, you\n\",1\n", "--id id"), "1");
}

#[test]
fn a_bad_row_costs_only_itself_and_knows_its_line() {
    let file = "id,a\r\n1,\"x\r\ny\"\r\n\r\n2\r\n3,x,y\r\n4,\"open\r\n5,x\r\n,x\r\n6,\"x\"\r\n7,\"a \"b\" c\"\r\n8,\"end";
    assert_eq!(outline(file, "--id id"), "1 !5 !6 !7 5 !9 6 !11 !12");
    assert_eq!(values("id,a\n2\n", "--id id --pad-rows"), [r#"{"id":"2","a":""}"#]);
}

#[test]
fn quotes_in_ordinary_text_are_kept() {
    assert_eq!(outline("id\n5\" nail\n\"Jaws\" poster\n", "--id id"), "5\" nail \"Jaws\" poster");
    assert_eq!(outline("id\n\"a\n\"b\"\n", "--id id --no-quotes"), "\"a \"b\"");
}

/// Good rows without end, counting the bytes that are taken.
struct Endless(&'static [u8], Rc<Cell<usize>>);

impl Read for Endless {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let len = (&self.0[self.1.get() % self.0.len()..]).read(buffer)?;
        self.1.set(self.1.get() + len);
        Ok(len)
    }
}

#[test]
fn an_unclosed_row_does_not_swallow_the_file() {
    for (start, row, most) in [
        ("id,a\n1,\"open\n", "2,the quick brown fox jumps over the lazy dog\n", 20 << 20),
        ("{\"id\":1,\"a\":[\n", "{\"id\":2}\n", 2 << 20),
        ("{\"id\":1,\"a\":\"open\n", "{\"id\":2}\n", 2 << 20),
    ] {
        let taken = Rc::default();
        let file = Cursor::new(start).chain(Endless(row.as_bytes(), Rc::clone(&taken)));
        let mut rows = Rows::open(&Source::pipe(file), &options("--id id"), &silent()).unwrap();
        assert!(rows.next().unwrap().unwrap().content.is_err());
        assert_eq!(rows.next().unwrap().unwrap().origin.text, row.trim_end());
        assert!(taken.get() < most, "{} bytes for {start:?}", taken.get());
    }
}

#[test]
fn a_last_row_of_totals_is_asked_about() {
    let file = "id,a,n\nTotal,,1\nb,x,2\nTotal,,3\n,,\n";
    assert_refused(file, "--id id", "line 4: the last row");
    assert_eq!(outline(file, "--id id --totals skip"), "Total b");
    assert_eq!(outline(file, "--id id --totals keep --allow-repeats"), "Total b Total");
    assert_eq!(outline("id,n\nTotal,3\n", "--id id"), "Total");
}
