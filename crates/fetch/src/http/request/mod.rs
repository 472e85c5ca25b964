//! Requests one object until there is a final response, through retries, redirects and opt-outs.

mod cookies;
mod downtime;
mod first_contact;
mod issuers;
mod requester;
mod robots;
mod tries;

pub(crate) use issuers::get_with_issuers;
pub(crate) use requester::{Answer, Requester, status_error};
pub(crate) use robots::check_tags;
