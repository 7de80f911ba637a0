use std::path::Path;

use anyhow::{Result, ensure};
use parquet::basic::Compression::{GZIP, SNAPPY, UNCOMPRESSED, ZSTD};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::schema::types::Type;
use serde_json::Value;

/// Each row as a JSON object. Other `columns` are not read, and so may have any type.
pub(super) fn rows(path: &Path, columns: &[&str]) -> Result<Vec<Value>> {
    let file = SerializedFileReader::try_from(path)?;
    for column in file.metadata().row_groups().iter().flat_map(|it| it.columns()) {
        let kind = column.compression();
        ensure!(
            matches!(kind, UNCOMPRESSED | SNAPPY | GZIP(_) | ZSTD(_)),
            "the compression {kind} is not implemented, only Snappy, gzip and Zstandard"
        );
    }
    let schema = file.metadata().file_metadata().schema();
    let wanted = schema.get_fields().iter().filter(|it| columns.contains(&it.name()));
    let wanted = Type::group_type_builder(schema.name()).with_fields(wanted.cloned().collect());
    file.get_row_iter(Some(wanted.build()?))?.map(|row| Ok(row?.to_json_value())).collect()
}

#[cfg(test)]
mod tests {
    use parquet::data_type::{ByteArray, ByteArrayType};
    use parquet::file::properties::WriterProperties;
    use parquet::file::writer::SerializedFileWriter;
    use parquet::schema::parser::parse_message_type;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_list_of_messages_reads_as_its_json() -> Result<()> {
        let schema = "message table { optional group messages (LIST) { repeated group list { optional group element { \
                      optional binary role (STRING); optional binary content (STRING); } } } }";
        let file = tempfile::NamedTempFile::new()?;
        let mut writer = SerializedFileWriter::new(
            file.reopen()?,
            parse_message_type(schema)?.into(),
            WriterProperties::builder().set_compression(GZIP(Default::default())).build().into(),
        )?;
        let mut group = writer.next_row_group()?;
        for values in [["user", "assistant", "user"], ["a", "é", "c"]] {
            let mut column = group.next_column()?.unwrap();
            column.typed::<ByteArrayType>().write_batch(
                &values.map(ByteArray::from),
                Some(&[4; 3]),
                Some(&[0, 1, 0]),
            )?;
            column.close()?;
        }
        group.close()?;
        writer.close()?;

        let message = |role: &str, content: &str| json!({ "role": role, "content": content });
        let expected =
            [vec![message("user", "a"), message("assistant", "é")], vec![message("user", "c")]];
        assert_eq!(rows(file.path(), &["messages"])?, expected.map(|it| json!({ "messages": it })));
        assert_eq!(rows(file.path(), &["text"])?, [json!({}), json!({})]);
        Ok(())
    }
}
