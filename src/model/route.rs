//! What the rules know of where a call goes. It is all hashes, which are the same in every process because stores
//! keep them.

use arrayvec::ArrayVec;

use crate::base::Id;

/// How many leading segments of a path say which routes are related. `/api/v3/search/code` needs all four.
const FAMILY_DEPTH: usize = 4;

/// The families of a route, from the widest to the narrowest.
pub(crate) type Families = ArrayVec<Family, { FAMILY_DEPTH + 3 }>;

/// Routes that begin alike, and so are likely to draw on the same quotas.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Family {
    pub id: Id,
    /// The last segment that its routes have in common.
    pub segment: Option<Id>,
}

/// The family of all routes.
pub(crate) const ALL_ROUTES: Id = Id::of("/");

#[derive(Clone, Debug)]
pub(crate) struct Route {
    pub id: Id,
    /// Whose count the call takes from, if a quota is counted for each id.
    pub owner: Option<Owner>,
    /// `None` for a route that the policy names.
    method: Option<Id>,
    /// The path's first segment as it stands. Format 1 of both stores has routes under this.
    first_segment: Id,
    /// The leading segments, with ids taken out.
    segments: ArrayVec<Id, FAMILY_DEPTH>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Owner {
    /// The first id in the path. It has a count of its own only if answers show that.
    FirstId(Id),
    /// The policy says that this key has a count of its own.
    Declared(Id),
}

impl Route {
    /// `GET /v2/users/17/posts` and `GET /v2/users/18/posts` are one route, and their owners are 17 and 18.
    pub fn of_path(method: &str, path: &str) -> Route {
        let method = Id::of(method);
        let mut route = Route {
            // Without the space, `GET /get` and `POST /post` would have the same hash.
            id: method.and(" "),
            owner: None,
            method: Some(method),
            first_segment: Id::EMPTY,
            segments: ArrayVec::new(),
        };
        let mut rest = path.as_bytes();
        while !rest.is_empty() {
            let (segment, hash, has_digit) = take_segment(&mut rest);
            if segment.is_empty() {
                continue;
            }
            if route.segments.is_empty() {
                route.first_segment = hash;
            }
            // Numbers, UUIDs, hashes and most tokens have a digit.
            let name = if has_digit && !is_version(segment) {
                if route.owner.is_none() && !is_date(segment) {
                    route.owner = Some(Owner::FirstId(Id::of_key(segment)));
                }
                Id::EMPTY
            } else {
                hash
            };
            route.id = route.id.and_id(name);
            let _past_the_depth = route.segments.try_push(name);
        }
        route
    }

    /// A route that the policy names.
    pub fn named(name: Id) -> Route {
        Route {
            id: name,
            owner: None,
            method: None,
            first_segment: name,
            segments: ArrayVec::new(),
        }
    }

    pub fn is_named(&self) -> bool {
        self.method.is_none()
    }

    pub fn owner_id(&self) -> Option<Id> {
        self.owner
            .map(|(Owner::FirstId(id) | Owner::Declared(id))| id)
    }

    pub fn has_declared_owner(&self) -> bool {
        matches!(self.owner, Some(Owner::Declared(_)))
    }

    /// Stands for this route with this owner.
    pub fn instance(&self) -> Id {
        self.owner_id()
            .map_or(self.id, |owner| self.id.and_id(owner))
    }

    /// Stands for this route, and for its owner too if the policy declares one.
    pub fn declared_instance(&self) -> Id {
        if self.has_declared_owner() {
            self.instance()
        } else {
            self.id
        }
    }

    /// The id of the probe gate that stands before the route while a refusal holds it.
    pub fn gate(&self) -> Id {
        self.declared_instance().and("held")
    }

    /// All routes, those with its method, those with its first segment, and those with its method and each of its
    /// leading segments. The routes that a policy names are one family.
    pub fn families(&self) -> Families {
        let mut id = self.method.unwrap_or(Id::EMPTY).and("/");
        let mut families = Families::new();
        families.extend([ALL_ROUTES, id].map(|id| Family { id, segment: None }));
        if !self.is_named() {
            families.push(Family {
                id: self.first_segment,
                segment: Some(self.first_segment),
            });
        }
        for &segment in &self.segments {
            id = id.and_id(segment);
            families.push(Family {
                id,
                segment: Some(segment),
            });
        }
        families
    }
}

/// Takes the bytes up to the next `/` off `path`. In the same pass it finds their hash, and whether they have a digit.
fn take_segment<'a>(path: &mut &'a [u8]) -> (&'a [u8], Id, bool) {
    let (mut length, mut hash, mut has_digit) = (0, Id::EMPTY, false);
    for &byte in path.iter().take_while(|byte| **byte != b'/') {
        length += 1;
        hash = hash.and_byte(byte);
        has_digit |= byte.is_ascii_digit();
    }
    let segment = &path[..length];
    *path = path.get(length + 1..).unwrap_or_default();
    (segment, hash, has_digit)
}

/// A version such as `v2` or `v1beta1` is no id.
fn is_version(segment: &[u8]) -> bool {
    match segment {
        [b'v' | b'V', b'0'..=b'9'] | [b'v' | b'V', b'0'..=b'9', _] => true,
        [b'v', b'0'..=b'9', stage @ ..] => [&b"alpha"[..], b"beta", b"."]
            .iter()
            .any(|word| stage.starts_with(word)),
        _ => false,
    }
}

/// A date such as `2024-01` is a version or a report's day, and in neither case whose count it is.
fn is_date(segment: &[u8]) -> bool {
    matches!(
        segment,
        [b'2', b'0', _, _, b'-', _, _] | [b'2', b'0', _, _, b'-', _, _, b'-', _, _]
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_taken_out_and_the_first_is_the_owner() {
        let route = |method, path| Route::of_path(method, path);
        let (a, b) = (
            route("GET", "/v2/users/17/posts/1"),
            route("GET", "/v2//Users/18/posts/1/"),
        );
        assert_eq!(a.id, b.id);
        assert_ne!(a.owner, b.owner);
        assert_eq!(a.owner, route("PUT", "/v1beta1/2024-01/teams/17").owner);
        assert_ne!(route("GET", "/get").id, route("POST", "/post").id);
        for other in [
            route("POST", "/v2/users/17/posts/1"),
            route("GET", "/v3/users/17/posts/1"),
            route("GET", "/v2/users/17/posts"),
        ] {
            assert_ne!(a.id, other.id);
        }
    }

    /// Stores keep these numbers.
    #[test]
    fn the_hashes_never_change() {
        let route = Route::of_path("GET", "/users/17");
        assert_eq!(
            [route.id, route.instance(), route.instance().narrow()].map(Id::as_number),
            [2_481_509_721, 5_375_206_540_058_601_004, 2_123_146_796]
        );
    }
}
