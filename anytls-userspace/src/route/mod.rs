//! Rule matching.
