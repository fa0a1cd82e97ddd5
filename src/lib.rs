#![doc = include_str!("api/tutorial.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]
#![warn(missing_docs)]

mod api;

pub use api::*;
