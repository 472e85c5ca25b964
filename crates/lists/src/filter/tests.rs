use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch, StringArray};
use arrow_schema::{DataType, TimeUnit};

use super::RowFilter;
use super::like::Pattern;

/// Four rows. `~` is NULL.
fn rows() -> RecordBatch {
    let column = |cells: &str, data_type: DataType| -> ArrayRef {
        let cells: StringArray = cells.split('|').map(|it| (it != "~").then_some(it)).collect();
        blobflow_columns::batch::cast_strictly(&(Arc::new(cells) as _), &data_type).unwrap()
    };
    let category = DataType::Dictionary(DataType::Int8.into(), DataType::Utf8.into());
    let in_tokyo = DataType::Timestamp(TimeUnit::Millisecond, Some("+09:00".into()));
    RecordBatch::try_from_iter([
        ("width", column("99| 100 |1e3|~", DataType::Utf8)),
        ("height", column("100|100|n/a|5", DataType::Utf8)),
        ("Lang", column("en|de|~|it's", category)),
        ("user", column("a.JPG|é.jpg|100%|~", DataType::LargeUtf8)),
        ("image id", column("9007199254740992|9007199254740993|0|~", DataType::UInt64)),
        ("score", column("0.7|0.3|NaN|-1", DataType::Float32)),
        ("price", column("1.10|2.00|~|0", DataType::Decimal128(5, 2))),
        ("safe", column("true|false|~|true", DataType::Boolean)),
        ("date", column("2024-01-01|2024-01-02|~|2023-12-31", DataType::Date32)),
        ("seen", column("2024-01-01T08:00:00|2024-01-01T10:00:00|~|~", in_tokyo)),
        ("raw", column("a|b|~|c", DataType::Binary)),
    ])
    .unwrap()
}

fn matching(condition: &str) -> Result<String, String> {
    let filter = condition.parse::<RowFilter>().map_err(|error| error.to_string())?;
    filter.check(rows().schema_ref()).map_err(|error| error.to_string())?;
    let matches = filter.matches(&rows()).unwrap();
    Ok(matches.values().set_indices().map(|row| row.to_string()).collect())
}

#[test]
fn conditions_follow_sql() {
    let cases = [
        ("width >= 100", "12"),
        ("100 > width", "0"),
        ("width * height >= 10000", "1"),
        ("width / height < 1 AND width / 2 = 49.5", "0"),
        ("1 + 2 * -width = -199", "1"),
        ("width % 2 = 0 AND -7 % 2 = -1", "12"),
        ("width / (height - 100) IS NULL", "0123"),
        ("\"image id\" % 2 = 1", "1"),
        ("\"image id\" + 1 = 9007199254740993", "0"),
        ("price * 10 IN (11, 0)", "03"),
        ("length(user) = 5 AND LENGTH(raw) = 1", "01"),
        ("lower(user) LIKE '%.jpg' AND upper(lang) <> lower('DE')", "01"),
        ("width < '2'", "12"),
        ("width < height", "02"),
        ("height <> 100", "3"),
        ("NOT height = 100", "3"),
        ("width BETWEEN 99.5 AND 1000", "12"),
        ("width NOT BETWEEN 100 AND 200 AND safe", "0"),
        ("lang IN ('en', 'it''s')", "03"),
        ("LANG NOT IN ('en')", "13"),
        ("width IN (1000, 5, '99')", "02"),
        ("100 IN (width, height)", "01"),
        ("lang IS NULL OR raw IS NOT NULL AND lang == 'de'", "12"),
        ("(lang IS NULL OR raw IS NOT NULL) AND lang != 'de'", "03"),
        ("NOT (lang = 'en' AND width < 500)", "123"),
        ("NOT (lang = 'en' OR width > 5000)", "1"),
        ("user LIKE '_.jpg'", "1"),
        ("user ILIKE '%.Jpg'", "01"),
        ("user NOT LIKE '%!%' ESCAPE '!'", "01"),
        ("\"image id\" = 9007199254740993", "1"),
        ("`image id` <= 0", "2"),
        ("score >= 0.7", "0"),
        ("score IN (0.3, -1)", "13"),
        ("score <= '0.3'", "13"),
        ("price = 1.1 OR price = 2", "01"),
        ("NOT safe", "1"),
        ("safe = TRUE", "03"),
        ("date >= '2024-01-01'", "01"),
        ("date < '2024-01-01 12:00:00'", "03"),
        ("seen < '2024-01-01'", "0"),
        ("seen = '2024-01-01T10:00:00+09:00'", "1"),
    ];
    for (condition, rows) in cases {
        assert_eq!(matching(condition).as_deref(), Ok(rows), "{condition}");
    }
}

#[test]
fn mistakes_are_refused_before_any_row_with_their_remedy() {
    let cases = [
        ("", "as in SQL"),
        ("width >", "found: the end"),
        ("width > 1 height", "found: height"),
        ("width > 1; DROP", "found: ;"),
        ("lang = 'en", "Unterminated"),
        ("lang = \"en\"", "single quotes"),
        ("lang = NULL", "IS NULL"),
        ("width ^ 2 > 5", "the operator ^"),
        ("sqrt(width) > 5", "sqrt(width)"),
        ("image-id > 5", "double quotes"),
        ("date + 1 > 5", "date + 1 needs numbers"),
        ("lower(score) = 'a'", "needs text"),
        ("score > 'high'", "'high' where it needs a number"),
        ("date > '31/12/2024'", "2024-12-31"),
        ("date > 2024", "single quotes"),
        ("raw = 'a'", "`raw` of type Binary"),
        ("score LIKE '0%'", "LIKE needs text"),
        (&"(".repeat(100), "nested too deeply"),
        (&["width = 1"; 5000].join(" OR "), "with IN"),
    ];
    for (condition, remedy) in cases {
        let message = matching(condition).unwrap_err();
        assert!(message.contains(remedy), "{condition:.50}: {message}");
    }
}

#[test]
fn long_conditions_within_the_limit_work() {
    let list: Vec<_> = (100..20_000).map(|it| it.to_string()).collect();
    assert_eq!(matching(&format!("width IN ({})", list.join(","))).unwrap(), "12");
    assert_eq!(matching(&["width = 99"; 250].join(" OR ")).unwrap(), "0");
}

#[test]
fn the_text_of_a_filter_ignores_spacing_and_case_but_not_values() {
    let text = |condition: &str| condition.parse::<RowFilter>().unwrap().to_string();
    assert_eq!(text("Lang='it''s'  and\nW>=1"), "lang = 'it''s' AND w >= 1");
    assert_ne!(text("lang = 'en'"), text("lang = 'EN'"));
}

#[test]
fn like_agrees_with_a_naive_matcher() {
    fn naive(pattern: &[char], text: &[char]) -> bool {
        match pattern {
            [] => text.is_empty(),
            ['!', first, rest @ ..] => text.first() == Some(first) && naive(rest, &text[1..]),
            ['%', rest @ ..] => (0..=text.len()).any(|skip| naive(rest, &text[skip..])),
            [first, rest @ ..] => {
                text.first().is_some_and(|it| *first == '_' || it == first)
                    && naive(rest, &text[1..])
            }
        }
    }
    let mut random = fastrand::Rng::with_seed(1);
    let mut word = |letters: &[char]| -> Vec<char> {
        (0..random.usize(..7)).map(|_| letters[random.usize(..letters.len())]).collect()
    };
    for _ in 0..20_000 {
        let (pattern, text) = (word(&['\\', 'é', '%', '_', '!']), word(&['\\', 'é', '%']));
        let compiled = Pattern::new(&String::from_iter(&pattern), Some('!'), false).unwrap();
        let found = compiled.matches(&String::from_iter(&text), &mut Vec::new());
        assert_eq!(found, naive(&pattern, &text), "{text:?} LIKE {pattern:?}");
    }
}
