//! Where `RTLD_NEXT` leads from an object. The loader would tell only that object itself.

use std::iter::successors;

use sidewire_runtime::calls;

use crate::objects::Object;

/// The first object after `caller` that `defines` a name, or `None` if that comes after the C library
/// in the program's own scope.
pub(crate) fn next_from(caller: Object, defines: impl Fn(Object) -> bool) -> Option<Object> {
    if is_searched_first(caller) {
        return after(caller, Object::up_to_c_library()).find(|&it| defines(it));
    }
    calls::with_objects_loaded(|| {
        // It searches what `dlopen` loaded together with the caller.
        let root = successors(Some(caller), |&it| loader_of(it)).last()?;
        if is_searched_first(root) {
            return None;
        }
        after(caller, breadth_first(root)).find(|&it| defines(it))
    })?
}

fn is_searched_first(object: Object) -> bool {
    Object::up_to_c_library().any(|it| it == object)
}

fn after(object: Object, scope: impl Iterator<Item = Object>) -> impl Iterator<Item = Object> {
    scope.skip_while(move |&it| it != object).skip(1)
}

/// The object for whose sake this one was loaded.
fn loader_of(object: Object) -> Option<Object> {
    let mut earlier = Object::all().take_while(|&it| it != object);
    earlier.find(|it| it.needs().any(|name| object.is_named(name)))
}

/// An object, and all that it needs.
fn breadth_first(root: Object) -> impl Iterator<Item = Object> {
    let mut scope = vec![root];
    (0..).map_while(move |index| {
        let object = *scope.get(index)?;
        for name in object.needs() {
            let needed = Object::all().find(|it| it.is_named(name));
            scope.extend(needed.filter(|it| !scope.contains(it)));
        }
        Some(object)
    })
}
