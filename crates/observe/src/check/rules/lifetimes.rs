//! Objects that are used too late, destroyed too early or never, or used by the wrong process.

use super::{Inherited, Refusal};
use crate::check::draft::{Draft, Drafts};
use crate::check::program::{Call, Object, Program};
use crate::check::rule::{Rule, Severity};
use softverbs_model::Error;
use softverbs_model::text::{counted, one};
use softverbs_model::trace::{Handle, ObjectKind};

/// How many objects of a list are shown with their stacks.
const SHOWN: usize = 3;

const OPEN_AGAIN: &str =
    "open the device again in the child, and leave the parent's objects to the parent";

pub(super) fn refused(
    program: &Program,
    out: &mut Drafts,
    refusal: &Refusal<'_>,
    inherited: Inherited<'_>,
) {
    let Refusal {
        function,
        error,
        subject,
        ..
    } = *refusal;
    let object = program.objects.get(&subject);
    let mut title = object.map(Object::title);
    let draft = match *error {
        Error::InUse(name) => {
            let users = program.users(subject);
            let draft = Draft::error(
                Rule::StillInUse,
                format!("{} is destroyed or changed while it is in use", one(name)),
            )
            .fact(match users.is_empty() {
                true => "it has a bound window, or is attached to a multicast group".into(),
                false => format!("it is used by {}", census(&users)),
            })
            .help("destroy objects in the reverse order of their creation");
            with_origins(draft, &users)
        }
        Error::NotLive(_) if object.is_some_and(|object| object.destroyed.is_none()) => return,
        Error::NotLive(name) => {
            let draft = match object {
                Some(object) => Draft::error(
                    Rule::UseAfterDestroy,
                    format!("{} is used after it was {}", one(name), object.verbs().1),
                )
                .at(object.verbs().1, object.destroyed.as_ref())
                .at(object.verbs().0, &object.created),
                None => Draft::error(
                    Rule::UseAfterDestroy,
                    format!("a pointer is used that is not that of a live {name}"),
                ),
            };
            draft
                .hardware(
                    "libibverbs reads freed memory: the call may crash, or act on another object.",
                )
                .help("clear the pointer when the object is destroyed")
        }
        Error::Inherited => {
            let origin = inherited(subject);
            title = origin.as_ref().map(|(title, _)| title.clone());
            Draft::error(Rule::ForkHazard, "a forked child uses an object of its parent")
                .at("created by the parent", origin.as_ref().map(|(_, site)| site))
                .hardware("An adapter's queues are not the child's: it crashes, or corrupts the parent's queues.")
                .help(OPEN_AGAIN)
        }
        _ => return,
    };
    let about = format!(
        "{function} on {} at {:#x}",
        title.as_deref().unwrap_or("the object"),
        subject.0
    );
    out.add(refusal.blame(draft, about));
}

pub(super) fn destroying(
    program: &Program,
    out: &mut Drafts,
    call: &Call,
    handle: Handle,
    inherited: Inherited<'_>,
) {
    match program.objects.get(&handle) {
        Some(Object {
            shape: ObjectKind::Context,
            destroyed: None,
            ..
        }) => {
            let left = program.users(handle);
            if !left.is_empty() && !program.faults.have_spoilt_teardown {
                out.add(leak("a device is closed with objects left", &left).blame(
                    census(&left),
                    "closed",
                    &call.site,
                ));
            }
        }
        Some(_) => {}
        // Exit handlers and destructors do this without being asked.
        None => {
            if let Some((title, site)) = inherited(handle) {
                out.add(Draft::warning(Rule::ForkHazard, "a forked child destroys an object of its parent")
                    .blame(format!("{title} at {:#x}", handle.0), "destroyed", &call.site)
                    .at("created by the parent", &site)
                    .hardware("On an adapter, that can destroy it for the parent too.")
                    .help("end the child with _exit, so that the parent's exit handlers do not run in it"));
            }
        }
    }
}

/// Libraries keep a context and a domain for good, so those alone are no leak. A process that has met an
/// injected fault is not expected to tidy up.
pub fn exiting(program: &Program, out: &mut Drafts) {
    let left = program.live(|object| !matches!(object.shape, ObjectKind::Context | ObjectKind::Pd));
    if !left.is_empty() && !program.faults.have_struck {
        out.add(leak("the process exits with objects left", &left).fact(census(&left)));
    }
}

fn leak(message: &str, left: &[&Object]) -> Draft {
    let draft = Draft::new(Severity::Note, Rule::Leak, message)
        .hardware("The kernel frees them now. Until then they count against the adapter's limits.")
        .help("destroy what you create, above all in a process that runs for long");
    with_origins(draft, left)
}

/// Adds where the first of each kind was made.
fn with_origins(draft: Draft, objects: &[&Object]) -> Draft {
    kinds(objects)
        .iter()
        .take(SHOWN)
        .fold(draft, |draft, (first, _)| {
            draft.at(
                format!("{} {}", first.name, first.verbs().0),
                &first.created,
            )
        })
}

/// The first object of each kind, and how many there are.
fn kinds<'a>(objects: &[&'a Object]) -> Vec<(&'a Object, u64)> {
    let mut kinds: Vec<(&Object, u64)> = Vec::new();
    for object in objects {
        match kinds
            .iter_mut()
            .find(|(first, _)| first.name == object.name)
        {
            Some((_, count)) => *count += 1,
            None => kinds.push((object, 1)),
        }
    }
    kinds
}

/// Such as "2 QPs, 1 region".
fn census(objects: &[&Object]) -> String {
    let counts = kinds(objects)
        .into_iter()
        .map(|(first, count)| counted(count, first.name));
    counts.collect::<Vec<_>>().join(", ")
}
