//! Predicts the next pages from the majority trend of recent faults.
