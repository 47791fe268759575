"""Operations that compute on codes."""
