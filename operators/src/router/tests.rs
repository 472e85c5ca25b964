use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{ArrayRef, Int64Array, RecordBatch, StringArray};

use super::*;

fn deal<T: 'static>(router: &mut Router<T>, sender: usize, records: Vec<T>) -> [Vec<T>; 3] {
    let mut targets = [Vec::new(), Vec::new(), Vec::new()];
    router.route(sender, records, &mut targets).unwrap();
    targets
}

fn refusal<T: 'static>(mut router: Router<T>, record: T) -> String {
    match router.route(0, vec![record], &mut [Vec::new()]) {
        Err(TaskError::Failed(cause)) => cause.to_string(),
        other => panic!("{other:?}"),
    }
}

/// Row `id` has the key `id % 20`, where 0 is NULL.
fn batch(ids: std::ops::Range<i64>) -> RecordBatch {
    let keys = ids.clone().map(|id| (id % 20 > 0).then(|| format!("key {}", id % 20)));
    let keys: ArrayRef = Arc::new(StringArray::from_iter(keys));
    let ids: ArrayRef = Arc::new(Int64Array::from_iter_values(ids));
    RecordBatch::try_from_iter([("id", ids), ("key", keys)]).unwrap()
}

fn ids(batches: &[RecordBatch]) -> Vec<i64> {
    let columns = batches.iter().map(|batch| batch.column(0).as_primitive::<Int64Type>());
    columns.flat_map(|column| column.values().to_vec()).collect()
}

#[test]
fn forward_keeps_a_sender_to_one_task() {
    assert_eq!(deal(&mut Router::forward(), 4, vec![1, 2]), [vec![], vec![1, 2], vec![]]);
}

#[test]
fn round_robin_starts_at_the_sender_and_goes_on_across_calls() {
    let mut router = Router::round_robin();
    assert_eq!(deal(&mut router, 1, vec![1, 2, 3, 4]), [vec![3], vec![1, 4], vec![2]]);
    assert_eq!(deal(&mut router, 1, vec![5]), [vec![], vec![], vec![5]]);
}

#[test]
fn hash_agrees_with_keyed_state() {
    let targets = deal(&mut Router::hash(|n: &u32| n % 50), 0, (0..500).collect());
    assert_eq!(targets.iter().map(Vec::len).sum::<usize>(), 500);
    for (task, records) in targets.iter().enumerate() {
        assert!(!records.is_empty() && records.is_sorted());
        assert!(records.iter().all(|n| task_for_key(&(n % 50), 3) == task));
    }
}

#[test]
fn broadcast_reaches_every_task() {
    assert_eq!(deal(&mut Router::broadcast(), 0, vec![1, 2]), [[1, 2]; 3]);
}

#[test]
fn by_follows_the_function_and_refuses_a_task_that_is_not_there() {
    let mut router = Router::by(|n: &usize| *n);
    assert_eq!(deal(&mut router, 0, vec![2, 0, 2]), [vec![0], vec![], vec![2, 2]]);
    let error = refusal(router, 1);
    assert!(error.contains("task 1 of 1"), "{error}");
}

#[test]
fn spread_rows_stays_even_whatever_the_batch_sizes() {
    let (mut router, mut totals, mut next) = (Router::spread_rows(), [0; 3], 0);
    for rows in [1, 1, 0, 2, 1024, 4, 1, 5] {
        let targets = deal(&mut router, 2, vec![batch(next..next + rows)]);
        assert!(targets.iter().flatten().all(|batch| batch.num_rows() > 0));
        let mut seen = ids(&targets.concat());
        seen.sort_unstable();
        assert_eq!(seen, Vec::from_iter(next..next + rows));
        next += rows;
        totals.iter_mut().zip(&targets).for_each(|(total, share)| *total += ids(share).len());
        assert!(totals.iter().max().unwrap() - totals.iter().min().unwrap() <= 1, "{totals:?}");
    }
}

#[test]
fn rows_with_one_key_meet_in_one_task() {
    let by_id =
        |batch: &RecordBatch, row| batch.column(0).as_primitive::<Int64Type>().value(row) % 20;
    for mut router in [Router::hash_columns(["key"]), Router::hash_rows(by_id)] {
        let batches = vec![batch(0..33), batch(33..34), batch(0..200).slice(34, 166)];
        let shares = deal(&mut router, 0, batches).map(|share| ids(&share));
        assert_eq!(shares.concat().len(), 200);
        for share in &shares {
            assert!(!share.is_empty() && share.is_sorted());
            assert!(share.iter().all(|id| share.contains(&((id + 20) % 200))));
        }
    }
}

#[test]
fn hash_columns_names_the_columns_it_found() {
    let error = refusal(Router::hash_columns(["host"]), batch(0..1));
    assert!(error.contains(r#""host""#) && error.contains(r#"["id", "key"]"#), "{error}");
}
