//! What a release has stored or named keeps working.
